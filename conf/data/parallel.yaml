_target_: lmtrain.translation.data.TranslationData
path: null # null, with no hub: a generated sample
val_path: null
test_path: null
hub: null # a dataset's name; `path` wins over it
subset: null
split: null
source_lang: null # a suffix, column, key, or number from 1; null: the first
target_lang: null
encoding: null
val_ratio: 0.05
test_ratio: 0.05
held_out_pairs: 1000 # the most that either ratio takes
drop_leaks: true # training goes without the sources that a held-out split has
vocabulary: subwords # or words
vocab_size: 4000 # of each side
max_length: 128 # tokens; longer training pairs are dropped
batch_tokens: 1000 # null: shuffled batches of batch_size pairs
batch_size: 512 # the most pairs in a batch
val_limit: 500 # pairs in each validation during training
workers: 0
