"""A simulated person as one camera sees them."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from unireid.data.simulation.people import Colour, Look, Person, shaded

Point = tuple | np.ndarray
CANVAS = 96, 192  # width and height. It is saved at half that size, which smooths the edges.


@dataclass(frozen=True)
class Camera:
    light: np.ndarray  # the gain of red, green and blue
    wall: Colour
    ground: Colour
    horizon: float
    angle: float  # 0 sees people from the front, pi from behind
    blur: float
    harshness: float  # from 0 to 1: noise, loose crops and things in the way


def invent_camera(harshness: float, rng: np.random.Generator) -> Camera:
    return Camera(
        light=np.exp(harshness * (rng.normal(-0.08, 0.22) + rng.normal(0, 0.09, 3))),
        wall=shaded(rng, (140, 145, 140), 30),
        ground=shaded(rng, (135, 130, 125), 26 * harshness),
        horizon=rng.uniform(0.2, 0.7),
        angle=harshness * rng.uniform(-np.pi, np.pi),
        blur=harshness * rng.uniform(0.2, 1.1),
        harshness=harshness,
    )


def photograph(person: Person, look: Look, camera: Camera, rng: np.random.Generator) -> Image.Image:
    canvas = Image.new("RGB", CANVAS, camera.wall)
    draw = ImageDraw.Draw(canvas)
    draw.rectangle((0, camera.horizon * CANVAS[1], *CANVAS), camera.ground)
    for left, top, width, height in rng.uniform((-20, -20, 6, 10), (90, 110, 40, 70), (4, 4)).tolist():
        draw.rectangle((left, top, left + width, top + height), shaded(rng, camera.wall, 24))
    _draw_person(draw, person, look, camera, rng)
    if rng.random() < 0.25 * camera.harshness:
        left = rng.uniform(-40, 60)
        draw.rectangle((left, rng.uniform(120, 170), left + 70, CANVAS[1]), shaded(rng, camera.ground, 35))

    pixels = np.asarray(canvas.reduce(2).filter(ImageFilter.BoxBlur(camera.blur)))
    light = camera.light * np.exp(rng.normal(0, 0.1 * camera.harshness))
    noise = (2 + 6 * camera.harshness) * rng.standard_normal(pixels.shape[:2], np.float32)
    bands = [pixels[..., band] * np.float32(gain) + noise for band, gain in enumerate(light)]
    return Image.fromarray(np.stack(bands, axis=2).clip(0, 255).astype(np.uint8))


@dataclass
class Pen:
    """Draws in body units: x from the spine, y from 0 at the crown to 100 at the soles."""

    draw: ImageDraw.ImageDraw
    scale: float
    left: float
    top: float

    def points(self, *places: Point) -> list:
        return [(self.left + self.scale * x, self.top + self.scale * y) for x, y in places]

    def limb(self, start: Point, end: Point, width: float, colour: Colour) -> None:
        self.draw.line(self.points(start, end), colour, round(width * self.scale))

    def box(self, left: float, top: float, right: float, bottom: float, colour: Colour) -> None:
        self.draw.rectangle(self.points((left, top), (right, bottom)), colour)

    def trapezium(self, top_half: float, top: float, half: float, bottom: float, colour: Colour) -> None:
        corners = self.points((-top_half, top), (top_half, top), (half, bottom), (-half, bottom))
        self.draw.polygon(corners, colour)


def _draw_person(
    draw: ImageDraw.ImageDraw, person: Person, look: Look, camera: Camera, rng: np.random.Generator
) -> None:
    """From back to front."""
    slack = 0.4 + camera.harshness
    scale = 1.7 * (1 + 0.04 * slack * rng.normal())
    pen = Pen(draw, scale, 48 + 3.5 * slack * rng.normal(), 100 - 50 * scale + 3 * slack * rng.normal())
    angle = camera.angle + rng.normal(0, 0.7)
    facing = np.cos(angle)
    side = np.sin(angle)
    from_behind = facing < -0.3
    stride = rng.uniform(-1, 1) * (2 + 8 * abs(side))
    build = person.build
    half = build * (7 + 3.5 * abs(facing))  # half the torso's width
    hip = 100 * (1 - person.leg_share)
    is_coat = person.top.kind == "coat"
    hem = hip + (13 if is_coat else 1)
    has_backpack = look.bag and person.bag.kind == "backpack"
    bag = person.bag.shade
    back = -side * 5
    skin = person.skin

    # What is behind the body
    if look.umbrella:
        pen.limb((half, 2), (half + 2, 42), 1, (40, 40, 40))
        draw.pieslice(pen.points((-19, -8), (25, 18)), 180, 360, person.umbrella.shade)
    if has_backpack and not from_behind:
        pen.box(back - half - 6, 12, back + half + 6, 44, bag)

    # Legs
    bottom = person.bottom
    for sign in (-1, 1):
        thigh = sign * half * 0.45
        foot = sign * (4 * abs(facing) + stride)
        knee = (thigh + foot) / 2, (hip + 96) / 2
        pen.limb((thigh, hip), (foot, 96), 5 * build, skin)
        if bottom.kind != "skirt":
            pen.limb((thigh, hip), (foot, 96) if bottom.kind == "trousers" else knee, 8 * build, bottom.shade)
        pen.box(foot - 4 + 2 * side, 94.5, foot + 4 + 2 * side, 100, person.shoes.shade)
    flare, length = (1.35, 22) if bottom.kind == "skirt" else (0.9, 8)
    pen.trapezium(0.9 * half, hip, flare * half, hip + length, bottom.shade)

    # Torso
    pen.trapezium(half, 17, half * (1.05 if is_coat else 0.92), hem, person.top.shade)
    _draw_pattern(pen, person, 0.9 * half, hem)
    if look.open_jacket:
        if not from_behind:
            zipper = side * half / 2
            pen.box(zipper - 3.5, 17, zipper + 3.5, hip, person.shirt.shade)
        # The shirt hangs out, so a caption names nothing that its image hides.
        pen.box(-half, hem - 4, half, hem + 4, person.shirt.shade)

    # Arms
    sleeve = tuple(int(0.88 * value) for value in person.top.shade)
    for sign in (-1, 1):
        shoulder = np.array([sign * half * (0.6 + 0.45 * abs(facing)), 18])
        hand = shoulder + np.array([sign * (2.5 - 0.5 * stride), 35])
        cuff = shoulder + (0.4 if person.top.kind == "t-shirt" else 0.88) * (hand - shoulder)
        pen.limb(shoulder, hand, 3.6 * build, skin)
        pen.limb(shoulder, cuff, 5 * build, sleeve)

    # The bag
    if has_backpack and from_behind:
        pen.box(back - 9, 14, back + 9, 40, bag)
    elif has_backpack:
        for x in (-0.6 * half, 0.6 * half):
            pen.limb((x, 17), (x, 36), 2, bag)
    elif look.bag:
        x = np.copysign(half + 6, facing)
        pen.limb((0.7 * x, 18), (x, 56), 1, bag)
        pen.box(x - 7, 54, x + 7, 72, bag)

    # Head
    hair = person.hair
    turn = 2 * side
    if hair.kind == "long":
        pen.box(-7 - turn, 4, 7 - turn, 27 if from_behind else 20, hair.shade)
    if hair.kind != "long" or not from_behind:
        pen.limb((0, 12), (0, 18), 4.5, skin)
    draw.ellipse(pen.points((-6, 0), (6, 13)), hair.shade)
    if not from_behind:
        draw.ellipse(pen.points((-4.6 + turn, 4), (4.6 + turn, 15)), skin)
        for x in (-2, 2):
            eye = x + 1.4 * turn
            pen.box(eye - 0.4, 8, eye + 0.4, 8.8, (50, 40, 40))


def _draw_pattern(pen: Pen, person: Person, half: float, hem: float) -> None:
    shade = person.pattern_shade
    gap = 4.5 + 5 * person.pattern_size
    downwards = np.arange(21, hem - 2, gap)
    sideways = np.arange(-half + 2, half - 1, 0.8 * gap)
    match person.pattern:
        case "across":
            for y in downwards:
                pen.limb((-half, y), (half, y), gap / 3, shade)
        case "down":
            for x in sideways:
                pen.limb((x, 19), (x, hem - 1), gap / 4, shade)
        case "dots":
            for x in sideways:
                for y in downwards:
                    pen.box(x - 1.2, y - 1.2, x + 1.2, y + 1.2, shade)
        case "band":
            y = 23 + 20 * person.pattern_size
            pen.limb((-half, y), (half, y), 6, shade)
