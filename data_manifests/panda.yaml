name: panda
title: PANDA (Wang et al., CVPR 2020), with its tracks cropped
source: https://github.com/THU-luvision/PANDA-Toolkit
terms: See its authors' page.
layout: PANDA/<sequence>/<track>/<image>.jpg
unchecked: PANDA is video, with no ReID release. Crop each track of each sequence into a folder of its own.
names: ['(?i)(?!(?:train|val|test|query|gallery)/[^/]+$)(?P<label>.+)/[^/]+$']  # A split is no person.
editions:
  - folders: [PANDA]
    splits: {train: .}
