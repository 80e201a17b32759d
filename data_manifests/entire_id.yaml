name: entire_id
title: ENTIRe-ID (Yildiz and Kasim, FG 2024)
source: https://serdaryildiz.github.io/ENTIRe-ID
terms: See its authors' page.
layout: ENTIRe-ID/{query,bounding_box_test}/00123_c007s0_456789.jpg
unchecked: Not checked on the real files. No training split is public.
names: ['(?i)(?P<identity>\d+)_c(?P<camera>\d+)s\d+_']
test_stands_in: true
editions:
  - folders: [ENTIRe-ID, ENTIRe_ID, entireid]
    splits: {train: bounding_box_train, query: query, gallery: bounding_box_test}
