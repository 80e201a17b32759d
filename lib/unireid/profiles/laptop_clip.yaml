about: Real data, and CLIP ViT-B/16 with its last two blocks trained from a cache. The first run fills that, in 10 to 30 minutes.
data:
  multi_camera: [market1501]
  captioned: [market1501_tracks]
  i2i: [cuhk03_np, cuhk01]
  t2i: [cuhk_pedes]
  subset: laptop
  val_people: {cuhk03_np: 100}
  per_camera: {market1501: 2, market1501_tracks: 6}
image: {library: open_clip, name: ViT-B-16-quickgelu, pretrained: openai, size: [192, 96]}
stage1_image: {neck: true}
stage1:
  epochs: 4
  steps: 95
  text: &text {library: open_clip, name: ViT-B-16-quickgelu, pretrained: openai}
  image_blocks: 2
  text_blocks: 2
  token_dropout: 0.6
  optimiser: {image_rate: 3.0e-4, text_rate: 1.0e-4, new_rate: 1.0e-3, decay: 0.05}
  batch: {size: 32, per_person: 4}
  captioned_batch: {size: 16, per_person: 2}
  image_augmentation: &clean {flip: 0, shift: 0, erase: 0, blur: 0, grey: 0}
  weights: {matching: 0.25, structure: 0.25, reconstruction: 0}
  loss: {name: iam, scale: 14.3, tau: 0.05, margin: 0.2}
  triplet_factor: 14.3
  shared_dim: null
  momentum: 0.9
  centroid_update: 0.5
  centroid_pictures: 1
  dynamix: {drop_below: 0.6, move_above: 0.7, merge_above: 0.6}
  watches: 0
stage2:
  epochs: 2
  text: *text
  image_blocks: 2
  text_blocks: 2
  optimiser:
    name: adamw
    decay: 0.05
    eps: 1.0e-8
    bias_factor: 1
    warmup: 0.1
    stepwise: false
    image_rate: 1.0e-4
    text_rate: 3.0e-4
    new_rate: 1.0e-3
  image_augmentation: *clean
  text_augmentation: {mask: 0, replace: 0, delete: 0}
  loss: {name: tal, tau: 0.05, margin: 0.2, scale: 14.3}
  heads: {token_dim: 0}
  divide_from: null
  watches: 0
pretraining: {epochs: 1}
zero_shot: [own]
# Every claim of the paper is tested. To fit a seed into 100 minutes, most of our own controls are not.
left_out:
  [joint, pair_only, statistics_only, text_off, no_*, text_domain_clean, "*identity_loss",
   cold_unfrozen, cold_distilled, cold_branch, warm_unfrozen, pcgrad, averaged]
searched: true
side_by_side: 2
run_gib: 5
pace: {stage1_step: 1.65, trained_step: 3.5, frozen_step: 0.75, run: 30, photo_scores: 90, notebook: 70}
