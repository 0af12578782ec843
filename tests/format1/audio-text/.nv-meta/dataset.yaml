__module__: energon_chatml
__class__: AudioTextWebdataset
sample_type:
  __module__: energon_chatml
  __class__: AudioTextSample
