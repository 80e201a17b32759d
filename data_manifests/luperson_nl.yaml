name: luperson_nl
title: LUPerson-NL (Fu et al., CVPR 2022), whose identities a tracker gave
source: https://github.com/DengpanFu/LUPerson-NL
terms: Research only.
layout: LUPerson-NL/<country>/<city>/<video>/000321_0004567_02.jpg
unchecked: Not checked on the real files. Only the extracted form is read, not the packed lmdb one.
names: ['(?:.+/)?(?P<video>[^/]+)/(?P<identity>\d+)_\d+_\d+\.']  # One video can stand under two cities.
editions:
  # A list.txt of your own, with an image's path on each line, chooses among its images.
  - folders: &folders [LUPerson-NL, LUPerson_NL, LUP-NL, lupnl]
    splits: {train: .}
    lists: {train: list.txt}
  - folders: *folders
    splits: {train: .}
