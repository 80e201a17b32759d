extends: paper
about: CLIP ViT-B/16 on one GPU, with whichever of six usual data sets are present. Its schedule is untuned.
data:
  # Of names joined by |, the first that is present is taken. MSMT17 comes late, because ICFG-PEDES and
  # RSTPReid test on its people.
  multi_camera: [market1501|cuhk03_np|msmt17|cuhk_pedes|rstpreid|icfg_pedes]
  captioned: [market1501|cuhk03_np|msmt17]  # with the captions that ReText's authors released
  single_camera: []
  i2i: [market1501, cuhk03_np, msmt17]
  t2i: [cuhk_pedes, icfg_pedes, rstpreid]
  optional: [market1501, cuhk03_np, msmt17, cuhk_pedes, icfg_pedes, rstpreid]
  val_people: {market1501: 50, cuhk03_np: 100, msmt17: 100}
stage1:  # A tenth of `paper`'s steps, since these sets are far smaller. The average follows ten times as fast.
  epochs: 20
  steps: 200
  momentum: 0.99
  dynamix: {relabel_from: 2}
gradient_checkpointing: true
every_gpu: false
pace: {stage1_step: 0.25, trained_step: 0.17, frozen_step: 0.07}
