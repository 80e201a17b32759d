name: msmt17
title: MSMT17 (Wei et al., CVPR 2018)
source: https://www.pkuvmc.com/dataset.html
terms: Research only, on request to its authors.
layout: MSMT17_V1/{train,test}/0123/0123_004_09_0303noon_0456_1.jpg and MSMT17_V1/list_{train,val,query,gallery}.txt
unchecked: The layout is that which public loaders read; it has not been checked on the real files.
names: ['(?P<identity>\d+)/\d+_\d+_(?P<camera>\d+)_']
restarts: true
retext: msmt17.json
editions:
  - name: V1
    folders: [MSMT17_V1, msmt17/MSMT17_V1, MSMT17]
    splits: {train: train, val: train, query: test, gallery: test}
    unmatched: [rstpreid]
    lists: &lists {train: list_train.txt, val: list_val.txt, query: list_query.txt, gallery: list_gallery.txt}
    official: &official
      train: {people: 1041, pictures: 30248}  # 32,621 with val; how they divide is unconfirmed
      val: {pictures: 2373}
      query: {people: 3060, pictures: 11659}
      gallery: {people: 3060, pictures: 82161}
  - name: V2  # faces blurred
    folders: [MSMT17_V2, msmt17/MSMT17_V2, MSMT17]
    splits: {train: mask_train_v2, val: mask_train_v2, query: mask_test_v2, gallery: mask_test_v2}
    unmatched: [rstpreid]
    lists: *lists
    official: *official
