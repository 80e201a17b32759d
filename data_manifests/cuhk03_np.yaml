name: cuhk03_np
title: CUHK03 (Li et al., CVPR 2014) under the new protocol (Zhong et al., CVPR 2017)
source: https://github.com/zhunzhong07/person-re-ranking/tree/master/CUHK03-NP
terms: Research only; ask its authors before any other use.
layout: cuhk03-np/detected/{bounding_box_train,query,bounding_box_test}/0858_c2_7.png
unchecked: Read so far only from a rebuilt copy of camera pair 1, not from the authors' archive.
names:
  - '(?i)(?P<identity>\d+)_c(?P<camera>\d+)_'
  - '(?P<group>[1-5])_(?P<identity>\d+)_(?P<camera>[12])_\d+\.'
# The second spelling numbers people afresh in each camera pair.
group_sizes: [843, 440, 77, 58, 49]
retext: cuhk03.json
editions:
  - name: detected
    folders: [cuhk03-np/detected, cuhk03_np/detected]
    splits: &splits {train: bounding_box_train, query: query, gallery: bounding_box_test}
    official:
      train: {people: 767, pictures: 7365}
      query: {people: 700, pictures: 1400}
      gallery: {people: 700, pictures: 5332}
  - name: labeled
    folders: [cuhk03-np/labeled, cuhk03_np/labeled]
    splits: *splits
    official:
      train: {people: 767, pictures: 7368}
      query: {people: 700, pictures: 1400}
      gallery: {people: 700, pictures: 5328}
subsets:
  laptop:
    cuhk03_np: 1-743  # of the 843 people of camera pair 1
