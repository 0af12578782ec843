"""A small chat dataset about drawn shapes."""

import json
import random
from pathlib import Path

import av
from PIL import Image, ImageDraw

_COLOURS = {"red": "#e5484d", "blue": "#3e83f8", "green": "#30a46c", "yellow": "#f5c518"}
_CORNERS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 60}
_BACKGROUND = "#f3efe6"

Shape = tuple[str, str, float, float]  # colour, name, and the centre as fractions of the canvas


def draw_dataset(folder: Path, rows: int = 40) -> Path:
    """Write images, a video and a JSONL file in LLaVA's dialect, and return the latter's path."""
    folder.mkdir(parents=True)
    rng = random.Random(0)
    _draw_video(folder / "ball.mp4")
    chats = [
        _row("<video>\nWhat happens here?", "A red circle bounces from left to right.", video="ball.mp4")
    ]
    for number in range(1, rows):
        count = rng.randint(1, 3)
        looks = zip(rng.sample(list(_COLOURS), count), rng.sample(list(_CORNERS), count), strict=True)
        shapes = [(*look, (place + 0.5) / count, rng.uniform(0.35, 0.65)) for place, look in enumerate(looks)]
        height = rng.randrange(140, 280)
        _draw(shapes, height * 2, height).save(folder / f"{number}.png")
        names = " and ".join(f"a {colour} {name}" for colour, name, _, _ in shapes)
        follow_up = [f"What colour is the {shapes[-1][1]}?", f"It is {shapes[-1][0]}."] * (count > 1)
        chats.append(_row("<image>\nWhat do you see?", f"I see {names}.", *follow_up, image=f"{number}.png"))
    path = folder / "chats.jsonl"
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats), encoding="utf-8")
    return path


def _row(*texts: str, **media: str) -> dict[str, object]:
    turns = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]
    return {"conversations": turns, **media}


def _draw(shapes: list[Shape], width: int, height: int) -> Image.Image:
    canvas = Image.new("RGB", (2 * width, 2 * height), _BACKGROUND)  # halved below, for smooth edges
    for colour, name, x, y in shapes:
        circle = x * canvas.width, y * canvas.height, canvas.height / 4
        ImageDraw.Draw(canvas).regular_polygon(circle, _CORNERS[name], fill=_COLOURS[colour])
    return canvas.reduce(2)


def _draw_video(path: Path) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=224, height=140)
        for step in range(40):
            height = 0.3 + 0.45 * (step % 20 / 10 - 1) ** 2
            image = _draw([("red", "circle", 0.15 + 0.7 * step / 39, height)], 224, 140)
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode(None))
