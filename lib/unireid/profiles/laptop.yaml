about: Real data, small pretrained models. Reconstruction is off, for its cost on a CPU.
data:
  multi_camera: [market1501]
  i2i: [market1501, cuhk03_np]
  t2i: [cuhk_pedes]
  subset: laptop
image:
  library: timm
  name: resnet18.a1_in1k
  layers: 3
  dim: 512
  neck: true
  size: [96, 48]
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
stage1:
  epochs: 14
  steps: 100
  text: &text
    library: transformers
    name: sentence-transformers/all-MiniLM-L6-v2
    layers: 2
    frozen_words: true
    dropout: false
    pooling: max
    neck: true
  optimiser: {image_rate: 1.0e-2, text_rate: 3.0e-4, new_rate: 2.0e-3, decay: 0.05}
  batch: {size: 64, per_person: 4}
  captioned_batch: {size: 24, per_person: 2}
  image_augmentation: {shift: 4, erase: 0.3, blur: 0, grey: 0}
  text_augmentation: {mask: 0, replace: 0, delete: 0.1}
  weights: {matching: 0.25, structure: 0.25, reconstruction: 0}
  loss: {name: iam, scale: 14.3, tau: 0.05, margin: 0.2}
  triplet_factor: 14.3
  shared_dim: null
  momentum: 0.9
  centroid_update: 0.5
stage2:
  epochs: 8
  text: *text
  optimiser:
    name: adamw
    decay: 0.05
    eps: 1.0e-8
    bias_factor: 1
    warmup: 0.1
    stepwise: false
    image_rate: 1.0e-3
    text_rate: 1.0e-3
    new_rate: 2.0e-3
  image_augmentation: {shift: 4, erase: 0.3}
  loss: {name: tal, tau: 0.05, margin: 0.2, scale: 14.3}
  text_augmentation: {mask: 0, replace: 0, delete: 0.2}
  heads: {token_dim: 512, token_ratio: 0.6}
  divide_from: 6
  watches: 2
zero_shot: [siglip]
joint_weight: 0.3
pace: {yardstick: 1.2, stage1_step: 2.45, trained_step: 2.8, frozen_step: 1.4, run: 60, photo_scores: 220, imported: 9000, notebook: 200}
