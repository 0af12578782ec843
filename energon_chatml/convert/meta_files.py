"""The names of a dataset's metadata."""

META = ".nv-meta"
# In that folder, Energon's files:
INDEX = "index.sqlite"
UUID = "index.uuid"
INFO = ".info.json"
SPLIT = "split.yaml"
#: And our own notes on the dataset.
NOTES = "energon_chatml.json"
