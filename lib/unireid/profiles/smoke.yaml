about: A few steps of every loss on a tiny simulated world. It tests the code, and its scores mean nothing.
data:
  multi_camera: [sim_mix]
  captioned: [sim_crowd]
  single_camera: [sim_tracks]
  i2i: [sim_plaza]
  t2i: [sim_witness]
world:
  sites:
    mall: {cameras: 3, harshness: 0.5}
    streets: {cameras: 4, harshness: 0.5}
    plaza: {cameras: 3, harshness: 0.5}
  sets:
    sim_mix: {people: {mall: 12}, pictures: 4, cameras: 2}
    sim_crowd: {people: {streets: 12}, pictures: 2, captions: 2}
    sim_tracks: {people: {streets: 12}, pictures: 4, noise: 0.2}
    sim_plaza: {people: {plaza: 20}, pictures: 6, cameras: 2, test: 8}
    sim_witness: {people: {plaza: 32}, pictures: 2, cameras: 2, captions: 2, val: 8, test: 6}
    sim_near: &check {people: {mall: 12}, first: 100, pictures: 2, cameras: 2, captions: 1, val: 4}
    sim_far: {<<: *check, people: {streets: 12}}
map_checks: [sim_near, sim_far]
zero_shot: [own]
trial: true
image: {library: unireid, name: small, pretrained: false, width: 16, dim: 16, neck: true, size: [32, 16], patch: 8}
stage1:
  epochs: 2
  steps: 3
  text: &text {library: unireid, name: small, pretrained: false, width: 16, dim: 16}
  optimiser: &optimiser {image_rate: 1.0e-3, text_rate: 1.0e-3, new_rate: 1.0e-3}
  batch: {size: 8, per_person: 2}
  captioned_batch: {size: 8, per_person: 2}
  image_augmentation: &augmentation {shift: 1, blur: 0.5, grey: 0.1}
  reconstruction: {width: 16, layers: 1}
  shared_dim: 16
  momentum: 0.5
  watches: 1
stage2:
  epochs: 2
  text: *text
  optimiser: *optimiser
  batch: 16
  image_augmentation: *augmentation
  heads: {token_dim: 16}
  views: 2
pace: {stage1_step: 0.05, trained_step: 0.02, frozen_step: 0.02, run: 0.5, notebook: 15}
