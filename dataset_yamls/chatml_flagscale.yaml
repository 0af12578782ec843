# Copy to DATASET/.nv-meta/dataset.yaml.
__module__: energon_chatml
__class__: ChatMLWebdataset
sample_type: {__module__: energon_chatml, __class__: ChatMLSample}
# FlagScale's shards hold paths. They are read under this folder, absolute or relative to the dataset.
media_root: media
