"""Running an encoder on samples held in memory."""

import itertools
import json

from energon_chatml import ChatMLSample, Turn


def sample(turns, images=(), videos=(), audios=(), **fields):
    conversation = json.dumps({"messages": turns, **fields} if turns else fields)
    media = {"imgs": list(images), "videos": list(videos), "audios": list(audios)}
    return ChatMLSample(__key__="key", __restore_key__=(), conversation=conversation, **media)


def sequences(encoder, *samples):
    return [encoder.postencode_sample(item) for one in samples for item in encoder.preencode_sample(one)]


def padded(encoder, *samples):
    return encoder.batch(sequences(encoder, *samples))


def packed(encoder, *samples):
    return encoder.batch([encoder.pack_selected_samples(sequences(encoder, *samples))])


def trained_texts(tokenizer, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: bool(pair[1]))
    return [tokenizer.decode([int(token) for token, _ in run]) for is_trained, run in runs if is_trained]


def stored(conversation, images=(), videos=(), audios=(), tags=None):
    """A sample as `convert` stores it, from a dataset with these tags."""
    media = {"imgs": list(images), "videos": list(videos), "audios": list(audios)}
    one = ChatMLSample(
        __key__="key", __restore_key__=(), conversation=conversation.to_json().decode(), **media
    )
    setattr(one, "__tags__" if hasattr(one, "__tags__") else "__subflavors__", tags or {})
    return one


def turns(*texts):
    """User and assistant by turns. A list is a turn's parts."""
    return [
        Turn(("user", "assistant")[index % 2], text if isinstance(text, list) else [text])
        for index, text in enumerate(texts)
    ]
