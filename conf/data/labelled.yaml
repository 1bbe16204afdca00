_target_: lmtrain.text.classifier.data.LabelledData
path: null # null, with no hub: a generated sample
val_path: null
test_path: null
hub: null # a dataset's name; `path` wins over it
subset: null
split: null
text_column: text
label_column: null # null: the one called label, category or the like, or the only other one
label_separator: auto # between several labels in a cell; null: a cell is one label
no_label: auto # what stands for a withheld label; null: nothing
name_classes: true # a dataset's own names, in place of its numbers
encoding: null
val_ratio: 0.1
test_ratio: 0.1
held_out_texts: 500 # the most that either ratio takes
vocab_size: 2048 # without init_from
context: 128 # tokens that the network reads at once
windows: true # false: the network reads only the first context of a text
batch_tokens: 1024
batch_size: 32 # the most texts in a batch
val_limit: 500 # texts in each validation during training
workers: 0
