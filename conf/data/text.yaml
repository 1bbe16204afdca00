_target_: lmtrain.text.data.TextData
path: null # null, with no hub: Python's own documentation
val_path: null
test_path: null
hub: null # a dataset's name; `path` wins over it
subset: null
split: null # such as train[:5%]; null: the dataset's own splits
text_column: null # null: `text`, unless the records are conversations
chat_template: null # a Jinja file, a model's folder or chatml; null: the model's own
encoding: null
val_ratio: 0.1
test_ratio: 0.0
held_out_megabytes: 4.0
drop_held_out: true # from training, the text that a held-out split has too
tokenizer: bpe # or bytes, a tokenizer.json, a run or a hub name
vocab_size: 2048
mode: packed # or lines, or documents
context: 128
batch_size: 12
val_limit: 128 # samples in each validation during training
workers: 0
cache_dir: null # null: ~/.cache/lmtrain
