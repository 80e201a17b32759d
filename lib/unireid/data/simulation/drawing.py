"""A simulated person as one camera sees them."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from unireid.data.simulation.people import Colour, Look, Person, shaded

CANVAS, SAVED = (96, 192), (48, 96)  # width, height; drawing at twice the size smooths the edges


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
    _Figure(draw, person, camera, rng).draw(look)
    if rng.random() < 0.25 * camera.harshness:
        left = rng.uniform(-40, 60)
        draw.rectangle((left, rng.uniform(120, 170), left + 70, CANVAS[1]), shaded(rng, camera.ground, 35))

    pixels = np.asarray(canvas.reduce(CANVAS[0] // SAVED[0]).filter(ImageFilter.BoxBlur(camera.blur)))
    light = camera.light * np.exp(rng.normal(0, 0.1 * camera.harshness))
    noise = (2 + 6 * camera.harshness) * rng.standard_normal(pixels.shape[:2], np.float32)
    bands = [pixels[..., band] * np.float32(gain) + noise for band, gain in enumerate(light)]
    return Image.fromarray(np.stack(bands, axis=2).clip(0, 255).astype(np.uint8))


class _Figure:
    """Draws in body units: x from the spine, y from 0 at the crown to 100 at the soles."""

    def __init__(
        self, draw: ImageDraw.ImageDraw, person: Person, camera: Camera, rng: np.random.Generator
    ) -> None:
        self.pen, self.person = draw, person
        slack = 0.4 + camera.harshness
        self.scale = 1.7 * (1 + 0.04 * slack * rng.normal())
        self.origin = 48 + 3.5 * slack * rng.normal(), 100 - 50 * self.scale + 3 * slack * rng.normal()
        angle = camera.angle + rng.normal(0, 0.7)
        self.facing, self.side = float(np.cos(angle)), float(np.sin(angle))
        self.half = person.build * (7 + 3.5 * abs(self.facing))  # half the torso's width
        self.hip = 100 * (1 - person.leg_share)
        self.hem = self.hip + (13 if person.top.kind == "coat" else 1)
        self.stride = rng.uniform(-1, 1) * (2 + 8 * abs(self.side))

    def draw(self, look: Look) -> None:
        person, half, from_behind = self.person, self.half, self.facing < -0.3
        if look.umbrella:
            self.limb((half, 2), (half + 2, 42), 1, (40, 40, 40))
            self.pen.pieslice(self.points((-19, -8), (25, 18)), 180, 360, person.umbrella.shade)
        backpack = look.bag and person.bag.kind == "backpack"
        if backpack and not from_behind:
            self.box(-self.side * 5 - half - 6, 12, -self.side * 5 + half + 6, 44, person.bag.shade)
        self.legs()
        self.torso()
        if look.open_jacket and not from_behind:
            self.box(self.side * half / 2 - 3.5, 17, self.side * half / 2 + 3.5, self.hip, person.shirt.shade)
        if look.open_jacket:  # The shirt hangs out, so a caption names nothing that its picture hides.
            self.box(-half, self.hem - 4, half, self.hem + 4, person.shirt.shade)
        self.arms()
        if backpack and from_behind:
            self.box(-self.side * 5 - 9, 14, -self.side * 5 + 9, 40, person.bag.shade)
        elif backpack:
            for x in (-0.6 * half, 0.6 * half):
                self.limb((x, 17), (x, 36), 2, person.bag.shade)
        elif look.bag:
            x = np.copysign(half + 6, self.facing)
            self.limb((0.7 * x, 18), (x, 56), 1, person.bag.shade)
            self.box(x - 7, 54, x + 7, 72, person.bag.shade)
        self.head(from_behind)

    def legs(self) -> None:
        person, hip = self.person, self.hip
        for sign in (-1, 1):
            top, foot = (sign * self.half * 0.45, hip), (sign * (4 * abs(self.facing) + self.stride), 96)
            knee = ((top[0] + foot[0]) / 2, (hip + 96) / 2)
            self.limb(top, foot, 5 * person.build, person.skin)
            if person.bottom.kind != "skirt":
                self.limb(
                    top,
                    foot if person.bottom.kind == "trousers" else knee,
                    8 * person.build,
                    person.bottom.shade,
                )
            self.box(foot[0] - 4 + 2 * self.side, 94.5, foot[0] + 4 + 2 * self.side, 100, person.shoes.shade)
        flare, end = (1.35, hip + 22) if person.bottom.kind == "skirt" else (0.9, hip + 8)
        self.trapezium(0.9 * self.half, hip, flare * self.half, end, person.bottom.shade)

    def torso(self) -> None:
        person, half, shade = self.person, self.half, self.person.pattern_shade
        self.trapezium(
            half, 17, half * (1.05 if person.top.kind == "coat" else 0.92), self.hem, person.top.shade
        )
        gap, inner = 4.5 + 5 * person.pattern_size, 0.9 * half
        downwards, sideways = np.arange(21, self.hem - 2, gap), np.arange(-inner + 2, inner - 1, 0.8 * gap)
        if person.pattern == "across":
            for y in downwards:
                self.limb((-inner, y), (inner, y), gap / 3, shade)
        elif person.pattern == "down":
            for x in sideways:
                self.limb((x, 19), (x, self.hem - 1), gap / 4, shade)
        elif person.pattern == "dots":
            for x, y in ((x, y) for x in sideways for y in downwards):
                self.box(x - 1.2, y - 1.2, x + 1.2, y + 1.2, shade)
        elif person.pattern == "band":
            y = 23 + 20 * person.pattern_size
            self.limb((-inner, y), (inner, y), 6, shade)

    def arms(self) -> None:
        person = self.person
        sleeve = tuple(int(0.88 * value) for value in person.top.shade)
        for sign in (-1, 1):
            shoulder = np.array([sign * self.half * (0.6 + 0.45 * abs(self.facing)), 18])
            hand = shoulder + np.array([sign * (2.5 - 0.5 * self.stride), 35])
            cuff = shoulder + (0.4 if person.top.kind == "t-shirt" else 0.88) * (hand - shoulder)
            self.limb(tuple(shoulder), tuple(hand), 3.6 * person.build, person.skin)
            self.limb(tuple(shoulder), tuple(cuff), 5 * person.build, sleeve)

    def head(self, from_behind: bool) -> None:
        skin, hair, turn = self.person.skin, self.person.hair, 2 * self.side
        if hair.kind == "long":
            self.box(-7 - turn, 4, 7 - turn, 27 if from_behind else 20, hair.shade)
        if hair.kind != "long" or not from_behind:
            self.limb((0, 12), (0, 18), 4.5, skin)
        self.pen.ellipse(self.points((-6, 0), (6, 13)), hair.shade)
        if not from_behind:
            self.pen.ellipse(self.points((-4.6 + turn, 4), (4.6 + turn, 15)), skin)
            for x in (-2, 2):
                self.box(x + 1.4 * turn - 0.4, 8, x + 1.4 * turn + 0.4, 8.8, (50, 40, 40))

    def points(self, *places: tuple[float, ...]) -> list[tuple[float, float]]:
        return [(self.origin[0] + self.scale * x, self.origin[1] + self.scale * y) for x, y in places]

    def limb(self, start: tuple[float, ...], end: tuple[float, ...], width: float, colour: Colour) -> None:
        self.pen.line(self.points(start, end), colour, round(width * self.scale))

    def box(self, left: float, top: float, right: float, bottom: float, colour: Colour) -> None:
        self.pen.rectangle(self.points((left, top), (right, bottom)), colour)

    def trapezium(
        self, top_half: float, top: float, bottom_half: float, bottom: float, colour: Colour
    ) -> None:
        corners = (-top_half, top), (top_half, top), (bottom_half, bottom), (-bottom_half, bottom)
        self.pen.polygon(self.points(*corners), colour)
