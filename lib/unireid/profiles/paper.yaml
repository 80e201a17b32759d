about: The paper's 13 data sets with CLIP ViT-B/16. Stage 2 is RDE's recipe; stage 1 and its schedule are reconstructed.
data:
  multi_camera: [entire_id, iust, cuhk_sysu, panda, owd]
  # ENTIRe-ID's training split and PANDA's crops were never released, and OWD needs a signed agreement.
  optional: [entire_id, panda, owd]
  captioned: [synth_pedes]
  single_camera: [luperson_nl]
  i2i: [cuhk03_np, market1501, msmt17]
  t2i: [cuhk_pedes, icfg_pedes, rstpreid]
  at_most: {synth_pedes: 1000000}
  official_stage2: true
image: {library: open_clip, name: ViT-B-16-quickgelu, pretrained: openai, size: [384, 128]}
# Reconstructed: the identity encoder gives its 768 features, and stage 2 projects the text to them.
stage1_image: {size: [256, 128], projected: false, neck: true}
stage1:  # Reconstructed. All else is the default in training/arms.py: 100 epochs of 400 steps.
  text: {library: transformers, name: google-bert/bert-base-uncased}
  centroid_pictures: 4  # Embedding millions of pictures would take far longer than the epoch.
  # CLIP's features start out alike, so labels stand until the warm-up has ended. Untuned.
  dynamix: {relabel_from: 10}
stage2:  # All else is RDE's published recipe, the default in training/arms.py.
  text: {library: open_clip, name: ViT-B-16-quickgelu, pretrained: openai}
  views: null  # RDE augments afresh at every step, and a frozen arm must see the pictures that RDE sees.
  store_gib: 64  # for those who set `views`
pretraining: {epochs: 5, optimiser: {stepwise: false}}  # Reconstructed: the paper gives no length.
zero_shot: [clip, siglip]
joint_weight: 0.3
workers: 16
every_gpu: true
needs_gpu: true
# Its steps were timed on one H100, with the noise pass. The rest is a guess.
pace: {measured: false, stage1_step: 0.125, trained_step: 0.09, frozen_step: 0.07, run: 60, photo_scores: 300, notebook: 120}
