# Copy to DATASET/.nv-meta/dataset.yaml.
__module__: energon_chatml
__class__: ChatMLWebdataset
sample_type: {__module__: energon_chatml, __class__: ChatMLSample}
# Pai-Megatron-Patch's converter stores every image with red and blue exchanged.
swap_red_blue: true
