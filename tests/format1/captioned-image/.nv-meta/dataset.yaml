__module__: energon_chatml
__class__: CaptionedImageWebdataset
sample_type:
  __module__: energon_chatml
  __class__: CaptionedImageSample
