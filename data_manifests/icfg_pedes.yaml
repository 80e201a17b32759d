name: icfg_pedes
title: ICFG-PEDES (Ding et al., 2021)
source: https://github.com/zifyloo/SSAN
terms: Research only, on request to its authors.
layout: ICFG-PEDES/ICFG-PEDES.json and ICFG-PEDES/imgs/{train,test}/
unchecked: The layout is that which public loaders read; it has not been checked on the real files.
annotations: [ICFG-PEDES.json, ICFG_PEDES.json]
names: ['\d+_\d+_(?P<camera>\d+)_']
editions:
  - folders: [ICFG-PEDES, ICFG_PEDES]
    unmatched: [rstpreid]
    official:
      train: {people: 3102, pictures: 34674, captions: 34674}
      test: {people: 1000, pictures: 19848, captions: 19848}
# Its paths are MSMT17's: the first folder is that set's split, not this one's.
borrows:
  msmt17: '(?i)/(?:mask_)?(train|test)(?:_v2)?/(\d+)/\d{4}_\d{3}_\d\d_[^/]*$'
