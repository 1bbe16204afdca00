# Sized for two cores. With init_from, the sizes are that model's.
_target_: lmtrain.text.classifier.config.ClassifierConfig
width: 128
heads: 4
layers: 2
dropout: 0.1
label_smoothing: 0.1
mask_ratio: 0.15
blend: true # with TF-IDF, as far as validation prefers; never for a pretrained encoder
