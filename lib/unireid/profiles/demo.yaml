about: Simulated people, small models trained from scratch. Reconstruction is off, for its cost on a CPU.
data:
  multi_camera: [sim_mix]
  captioned: [sim_crowd]
  single_camera: [sim_tracks]
  i2i: [sim_park, sim_plaza, sim_station]
  t2i: [sim_witness, sim_report, sim_notice]
world:
  sites:
    mall: {cameras: 40, harshness: 0.5}
    harbour: {cameras: 40, harshness: 0.7}
    depot: {cameras: 40, harshness: 0.9}
    streets: {cameras: 40, harshness: 0.6}
    lane: {cameras: 10, harshness: 0.6}
    park: {cameras: 2, harshness: 0.4}
    plaza: {cameras: 6, harshness: 0.7}
    station: {cameras: 15, harshness: 1.0}
    square: {cameras: 12, harshness: 0.6}
  sets:
    sim_mix: {people: {mall: 200, harbour: 200, depot: 200}, pictures: 8, cameras: 4}
    sim_crowd: {people: {streets: 1500}, pictures: 3, captions: 2}
    sim_tracks: {people: {streets: 1125}, pictures: 4, noise: 0.2}
    sim_park: {people: {park: 240}, pictures: 8, cameras: 2, test: 120}
    sim_plaza: {people: {plaza: 260}, pictures: 8, cameras: 3, test: 130}
    sim_station: {people: {station: 280}, pictures: 8, cameras: 4, test: 140}
    sim_witness: {people: {park: 120, plaza: 120, lane: 260}, pictures: 3, cameras: 2, captions: 2, val: 80, test: 100}
    sim_report: {people: {station: 800}, pictures: 3, cameras: 3, captions: 1, detail: 0.85, val: 70, test: 100}
    sim_notice: {people: {station: 700}, pictures: 3, cameras: 3, captions: 2, detail: 0.45, val: 70, test: 100}
    # Notebook 08's dial: the same people and cameras, with more and more change of appearance.
    sim_change_0: &dial {people: {square: 400}, pictures: 4, cameras: 4, captions: 1, val: 100, change: 0}
    sim_change_33: {<<: *dial, change: 0.33}
    sim_change_67: {<<: *dial, change: 0.67}
    sim_change_100: {<<: *dial, change: 1}
image:
  library: timm
  name: resnet10t
  pretrained: false
  width: 32
  layers: 3
  dim: 128
  neck: true
  size: [64, 32]
  patch: 8
stage1:
  epochs: 4
  steps: 90
  text: &text
    library: open_clip
    name: ViT-B-16-quickgelu
    pretrained: false
    width: 64
    layers: 1
    context: 48
    pooling: max
    neck: true
  optimiser: {image_rate: 1.5e-2, text_rate: 1.0e-3, new_rate: 5.0e-3, decay: 0.05}
  batch: {size: 64, per_person: 4}
  captioned_batch: {size: 32, per_person: 2}
  image_augmentation: {shift: 2, erase: 0.2, blur: 0, grey: 0}
  weights: {matching: 0.5, structure: 0.25, reconstruction: 0}
  loss: {name: iam, scale: 14.3, tau: 0.05, margin: 0.2}
  reconstruction: {width: 64, layers: 1}
  triplet_factor: 14.3
  shared_dim: null
  momentum: 0.9
  centroid_update: 0.5
  dynamix: {weight: 0.25, relabel_from: 2, drop_below: 0.6, move_above: 0.85, merge_above: 0.9}
stage2:
  epochs: 6
  pairs: 1600
  text: *text
  optimiser:
    name: adamw
    decay: 0.05
    eps: 1.0e-8
    bias_factor: 1
    warmup: 0.1
    stepwise: false
    image_rate: 8.0e-3
    text_rate: 5.0e-3
    new_rate: 5.0e-3
  image_augmentation: {shift: 2, erase: 0.2}
  loss: {name: tal, tau: 0.05, margin: 0.2, scale: 14.3}
  heads: {token_dim: 128, token_ratio: 0.75}
  text_augmentation: {mask: 0, replace: 0, delete: 0.1}
  divide_from: 5
  length_groups: 1
  watches: 3
pretraining: {pairs: null, epochs: 2, divide_from: null}
unstarted_factor: 3
side_by_side: 4
pace: {stage1_step: 0.17, trained_step: 0.12, frozen_step: 0.045, run: 3, photo_scores: 5, notebook: 25}
