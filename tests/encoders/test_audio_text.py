import itertools

import numpy as np
import pytest
from resuming import assert_resumes_exactly
from shards import chat, noise, sound, write_blend, write_dataset

from energon_chatml import AudioTextTaskEncoder, build_data_loader
from energon_chatml.errors import UserError


def tone(seconds, rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)


@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "ogg"])
def test_clips_are_averaged_resampled_cropped_and_padded(tmp_path, extension):
    clips = [
        np.stack([2 * tone(seconds, 44100), 0 * tone(seconds, 44100)], axis=1) for seconds in (3, 1.5, 0.5)
    ]
    samples = [
        {extension: sound(clip, 44100, extension.upper()), "txt": f"Clip {n}"} for n, clip in enumerate(clips)
    ]
    write_dataset(tmp_path / "clips", samples, "audio_text")
    write_dataset(tmp_path / "chats", [chat("Hi", "Ho")])
    encoder = AudioTextTaskEncoder(clip_seconds=2)
    [batch] = build_data_loader(
        write_blend(tmp_path / "blend.yaml", clips=1, chats=1),
        encoder,
        batch_size=4,
        split="val",
        num_workers=0,
    )
    assert list(batch) == ["audio_text"]
    text, waveform, lengths = batch["audio_text"].values()
    assert (text, waveform.shape, lengths.tolist()) == (["Clip 0", "Clip 1"], (2, 1, 64000), [64000, 48000])
    np.testing.assert_allclose(waveform[0, 0, 2000:], tone(2, 32000)[2000:], atol=0.02)
    assert not waveform[1, 0, 48000:].any()
    assert encoder.counts == {"too_short": 1, "wrong_sample_type": 1}


def test_training_crops_are_random_windows_of_the_clip(tmp_path):
    ramp = np.arange(32000) / 32768
    write_dataset(tmp_path, [{"wav": sound(ramp, 8000), "txt": "A ramp"}], "audio_text")
    loader = build_data_loader(
        tmp_path, AudioTextTaskEncoder(sampling_rate=8000, clip_seconds=1), batch_size=1
    )
    crops = [batch["audio_text"]["waveform"][0, 0].numpy() for batch in itertools.islice(loader, 30)]
    starts = [round(crop[0] * 32768) for crop in crops]
    assert len(set(starts)) > 25 and min(starts) < 6000 and max(starts) > 18000
    np.testing.assert_allclose(crops, [ramp[start : start + 8000] for start in starts], atol=1e-4)
    with pytest.raises(UserError, match="Leave packing off"):
        build_data_loader(tmp_path, AudioTextTaskEncoder(), batch_size=1, pack=True)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_resuming_is_exact_with_random_crops(tmp_path, num_workers):
    write_dataset(tmp_path, [{"wav": sound(noise(3, seed=n)), "txt": str(n)} for n in range(6)], "audio_text")
    encoder = AudioTextTaskEncoder(clip_seconds=1.5)
    assert_resumes_exactly(
        lambda: build_data_loader(
            tmp_path, encoder, batch_size=2, num_workers=num_workers, shuffle_buffer_size=3
        ),
        steps=6,
    )
