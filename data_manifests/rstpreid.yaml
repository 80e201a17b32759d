name: rstpreid
title: RSTPReid (Zhu et al., ACM MM 2021)
source: https://github.com/NjtechCVLab/RSTPReid-Dataset
terms: Research only; see its authors' page.
layout: RSTPReid/data_captions.json and RSTPReid/imgs/0123_c9_0004.jpg
unchecked: The layout is that which its authors describe; it has not been checked on the real files.
annotations: [data_captions.json]
names: ['(?i)\d+_c(?P<camera>\d+)_']
editions:
  - folders: [RSTPReid]
    # Its people are MSMT17's under new numbers: at least 2,660 of its training people are test people there.
    unmatched: [msmt17, icfg_pedes]
    official:
      train: {people: 3701, pictures: 18505, captions: 37010}
      val: {people: 200, pictures: 1000, captions: 2000}
      test: {people: 200, pictures: 1000, captions: 2000}
