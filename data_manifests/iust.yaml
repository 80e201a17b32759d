name: iust
title: IUSTPersonReID (Iran University of Science and Technology)
source: https://github.com/ComputerVisionIUST/IUST_PersonReId
terms: See its authors' page.
layout: IUSTPersonReID/{bounding_box_train,query,bounding_box_test}/0001_c2s1_024962_01.jpg
unchecked: The layout is that which its authors' loader reads; it has not been checked on the real files.
names: ['(?i)(?P<identity>-1|\d+)_c(?P<camera>\d+)_?s\d+_']  # Its README has an underscore that the files lack.
editions:
  - folders: [IUSTPersonReID, IUST_PersonReId, iust]
    splits: {train: bounding_box_train, query: query, gallery: bounding_box_test}
    official:
      train: {people: 1193, pictures: 72393}
      query: {pictures: 1428}
      gallery: {pictures: 45062}
