_target_: lmtrain.text.classifier.data.LabelledData
path: null # null, with no hub: a generated sample
val_path: null
test_path: null
hub: null # a dataset's name; `path` wins over it
subset: null
split: null
text_column: text
label_column: null # null: the one called label, category or the like, or the only other one
encoding: null
val_ratio: 0.1
test_ratio: 0.1
held_out_texts: 500 # the most that either ratio takes
vocab_size: 2048 # without init_from
context: 128 # tokens; the rest of a text is not read
batch_tokens: 1024
batch_size: 32 # the most texts in a batch
val_limit: 500 # texts in each validation during training
workers: 0
