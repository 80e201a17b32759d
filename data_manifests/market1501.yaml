name: market1501
title: Market-1501 (Zheng et al., ICCV 2015)
source: https://zheng-lab.cecs.anu.edu.au/Project/project_reid.html
terms: Research only; no distribution and no commercial use.
layout: Market-1501-v15.09.15/{bounding_box_train,query,bounding_box_test}/0777_c3s2_012345_02.jpg
names: ['(?i)(?P<identity>-1|\d+)_c(?P<camera>\d+)s\d+_']
# Its people are known by their files' names in any other folder or listing too. 0000 is nobody.
borrows:
  market1501: '/(?!0000)(\d{4})_c[1-6]s[1-6]_\d{6}_\d\d\.[^/]*$'
retext: market-1501.json
editions:
  - name: v15.09.15
    folders: [Market-1501-v15.09.15, market1501, Market-1501, market1501/Market-1501-v15.09.15]
    splits: {train: bounding_box_train, query: query, gallery: bounding_box_test}
    official:
      train: {people: 751, pictures: 12936}
      query: {people: 750, pictures: 3368}
      gallery: {people: 750, pictures: 15913}
