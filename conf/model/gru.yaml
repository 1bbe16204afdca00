# Sized for two cores.
_target_: lmtrain.translation.config.TranslatorConfig
width: 256
embedding: null # null: the width
layers: 1
heads: 4
bidirectional: true
attention: true
tie_embeddings: true
dropout: 0.1
label_smoothing: 0.1
teacher_forcing: 1.0
