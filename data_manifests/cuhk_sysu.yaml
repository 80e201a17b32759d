name: cuhk_sysu
title: CUHK-SYSU (Xiao et al., CVPR 2017), cropped
source: https://github.com/ShuangLI59/person_search
terms: Research only, on request to its authors.
layout: cuhksysu/cropped_images/p321_s4567_1.jpg, or cuhksysu4reid/{train,query,gallery}/08848_s17661_0000001_0.jpg
unchecked: Not checked on the real files. Nor is it confirmed that CUHK-PEDES keeps its numbers; look at a few pairs.
names: ['(?i)p(?P<identity>\d+)_s\d+', '(?i)(?:\d+/)?(?P<identity>\d+)[_.]']
cameras: {train: '0', query: '1', gallery: '0'}  # It has none, so query and gallery count as two.
retext: cuhk-sysu.json
editions:
  - name: cropped_images
    folders: [cuhksysu, cuhk_sysu, CUHK-SYSU]
    splits: {train: cropped_images}
    official:
      train: {people: 11934, pictures: 34574}
  - name: cuhksysu4reid  # Its names keep CUHK-SYSU's numbers.
    folders: [cuhksysu4reid, CUHK-SYSU/cuhksysu4reid, cuhk-sysu/CUHK-SYSU/cuhksysu4reid]
    splits: {train: train, query: query, gallery: gallery}
    official:
      train: {people: 5532, pictures: 15088}
      query: {pictures: 2900}
      gallery: {pictures: 5447}
