__module__: energon_chatml
__class__: ChatMLWebdataset
sample_type:
  __module__: energon_chatml
  __class__: ChatMLSample
