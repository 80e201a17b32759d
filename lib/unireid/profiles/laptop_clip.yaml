about: Real data, and CLIP ViT-B/16 with its whole image encoder trained, on half of each image's patches.
data:
  multi_camera: [market1501]
  captioned: [market1501_tracks]
  i2i: [cuhk03_np, market1501, cuhk01]
  t2i: [cuhk_pedes]
  aside: [cuhk01]  # It has the target's cameras.
  subset: laptop
  test_people: {market1501: 200, cuhk01: 300}
  val_people: {cuhk03_np: 100}
  per_camera: {market1501: 2, market1501_tracks: 6, cuhk03_np: 3}
# Once it is trained whole, this encoder embeds in bf16 with next to no error.
image: {library: open_clip, name: ViT-B-16-quickgelu, pretrained: openai, size: [192, 96], steady: true}
stage1_image: {neck: true}
stage1:
  epochs: 2
  steps: 100
  text: &text {library: open_clip, name: ViT-B-16-quickgelu, pretrained: openai}
  text_blocks: 2
  patch_dropout: 0.5
  optimiser: {image_rate: 5.0e-5, layer_decay: 0.8, text_rate: 1.0e-4, new_rate: 1.0e-3, decay: 0.05}
  batch: {size: 48, per_person: 4}
  captioned_batch: {size: 16, per_person: 2}
  image_augmentation: {flip: 0.5, shift: 6, erase: 0, blur: 0, grey: 0, brightness: 0.3}
  weights: {augmentation: 0, matching: 0.25, structure: 0.25, reconstruction: 0}
  loss: {name: iam, scale: 14.3, tau: 0.05, margin: 0.2}
  triplet_factor: 14.3
  shared_dim: null
  momentum: null
  centroid_update: 0.5
  centroid_pictures: 1
  dynamix: {drop_below: 0.6, move_above: 0.7, merge_above: 0.6, pictures: 2}
  watches: 0
stage2:
  epochs: 2
  text: *text
  text_blocks: 4
  patch_dropout: 0.5
  optimiser:
    name: adamw
    decay: 0.05
    eps: 1.0e-8
    bias_factor: 1
    warmup: 0.1
    stepwise: false
    image_rate: 5.0e-5
    layer_decay: 0.8
    text_rate: 1.0e-4
    new_rate: 1.0e-3
  image_augmentation: {flip: 0, shift: 0, erase: 0, blur: 0, grey: 0}
  text_augmentation: {mask: 0, replace: 0, delete: 0}
  loss: {name: tal, tau: 0.05, margin: 0.2, scale: 14.3}
  heads: {token_dim: 0}
  divide_from: null
  watches: 0
pretraining: {epochs: 1}
zero_shot: [own]
# Every claim of the paper is tested. To fit a seed into 150 minutes, most of our own controls are not.
left_out:
  [joint, pair_only, statistics_only, text_off, no_*, text_domain_clean, cold_*, warm_unfrozen, pcgrad]
searched: true
side_by_side: 2
run_gib: 7
pace: {stage1_step: 3.3, trained_step: 3.6, frozen_step: 0.6, run: 45, photo_scores: 160, notebook: 100}
