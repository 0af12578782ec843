__module__: megatron.bridge.data.energon.task_encoder_utils
__class__: ChatMLWebdataset
field_map:
  conversation: json
  imgs: jpgs,json[absent]
  videos: videos,json[absent]
