name: cuhk01
title: CUHK01 (Li et al., ACCV 2012)
source: https://www.ee.cuhk.edu.hk/~xgwang/CUHK_identification.html
terms: Academic research only.
layout: CUHK01/campus/0123004.png
names: ['(?P<identity>\d{4})00(?P<camera>[1-4])\.']
cameras: {'1': '1', '2': '1', '3': '2', '4': '2'}  # two shots by each
# It has no fixed split. Ours tests those who are not in this subset, and so have no captions there.
trains_on: [cuhk_pedes, laptop]
editions:
  - name: our split
    folders: [CUHK01]
    splits: {test: campus}
    official:
      train: {people: 376, pictures: 1504}
      test: {people: 595, pictures: 2380}
