about: Simulated people in a world built to meet the paper's premises, and small models with an aligned start.
data:
  multi_camera: [sim_mix]
  captioned: [sim_crowd]
  single_camera: [sim_tracks]
  i2i: [sim_park, sim_plaza, sim_station]
  t2i: [sim_witness]
world:
  shadows: 14
  sites:
    web: {cameras: 400, harshness: 0.3}
    mall: {cameras: 40, harshness: 0.15}
    harbour: {cameras: 40, harshness: 0.2}
    depot: {cameras: 40, harshness: 0.25}
    streets: {cameras: 100, harshness: 0.2}
    park: {cameras: 2, harshness: 0.25}
    plaza: {cameras: 6, harshness: 0.3}
    station: {cameras: 15, harshness: 0.35}
    square: {cameras: 12, harshness: 0.25}
    tunnel: {cameras: 40, harshness: 1}
  sets:
    sim_web: {people: {web: 12000}, pictures: 1, captions: 2, detail: 0}  # scripts/pretrain.py
    sim_mix: {people: {mall: 80, harbour: 80, depot: 80}, pictures: 4, cameras: 4}
    sim_crowd: {people: {streets: 2400}, pictures: 2, captions: 2}
    sim_tracks: {people: {streets: 1200}, pictures: 4, noise: 0.2}
    sim_park: {people: {park: 360}, pictures: 4, cameras: 2, val: 120, test: 150}
    sim_plaza: {people: {plaza: 360}, pictures: 4, cameras: 4, val: 120, test: 150}
    sim_station: {people: {station: 360}, pictures: 4, cameras: 4, val: 120, test: 150}
    sim_witness:
      {people: {park: 270, plaza: 270, station: 270}, first: 300, pictures: 3, cameras: 3, captions: 2, val: 210, test: 200}
    # Two more T2I benchmarks, for a longer study: --set data.t2i=[sim_witness,sim_report,sim_notice]
    sim_report: {people: {station: 800}, first: 300, pictures: 3, cameras: 3, captions: 1, detail: 0.85, val: 200, test: 200}
    sim_notice: {people: {station: 800}, first: 300, pictures: 3, cameras: 3, captions: 2, detail: 0.45, val: 200, test: 200}
    # Notebook 08 checks its map on these: targets that differ only in their cameras.
    sim_near: &check {people: {mall: 460}, first: 1000, pictures: 3, cameras: 3, captions: 2, val: 120}
    sim_far: {<<: *check, people: {tunnel: 460}}
map_checks: [sim_near, sim_far]
image: {library: unireid, name: small, size: [48, 24], patch: 8}
stage1_image: {neck: true}
stage1:
  epochs: 5
  steps: 100
  precision: fp32  # Layers this small gain nothing from bf16.
  text: &text {library: unireid, name: small, context: 48}
  optimiser: {image_rate: 1.3e-2, text_rate: 1.0e-2, new_rate: 1.0e-2, decay: 0.01}
  batch: {size: 64, per_person: 4}
  captioned_batch: {size: 32, per_person: 2}
  image_augmentation: &augmentation {shift: 0, erase: 0, blur: 0, grey: 0}
  weights: {matching: 0.5, structure: 0.25, reconstruction: 0.5}
  loss: {name: iam, scale: 14.3, tau: 0.05, margin: 0.2}
  reconstruction: {width: 16, layers: 1, every: 10}
  shared_dim: null
  momentum: 0.6
  watches: 1
  centroid_update: 0.5
  dynamix: {weight: 0.5, relabel_from: 2, drop_below: 0.5, move_above: 0.75, merge_above: 0.8}
stage2:
  epochs: 4
  precision: fp32
  text: *text
  optimiser:
    name: adamw
    decay: 0.05
    eps: 1.0e-8
    bias_factor: 1
    warmup: 0.1
    stepwise: false
    image_rate: 1.0e-3
    text_rate: 1.0e-2
    new_rate: 1.0e-2
  image_augmentation: *augmentation
  loss: {name: tal, tau: 0.05, margin: 0.2, scale: 14.3}
  heads: {token_dim: 32, token_ratio: 0.5}
  text_augmentation: {mask: 0, replace: 0, delete: 0.1}
  divide_from: 3
  watches: 2
pretraining: {epochs: 1, divide_from: null}
zero_shot: [own]
joint_weight: 0.033
searched: true
side_by_side: 4
pace: {yardstick: 0.0105, stage1_step: 0.062, trained_step: 0.06, frozen_step: 0.04, run: 2.5, photo_scores: 1, notebook: 20}
