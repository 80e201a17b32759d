name: owd
title: OWD (Zhang et al., IJCV 2024)
source: https://github.com/fxw13/OWD
terms: Non-commercial use under a signed agreement; no distribution.
layout: OWD/<person>/<image>.jpg
unchecked: Its own layout is not published, so it is read by the rules for a user's own folders.
editions:
  - folders: [OWD]
    splits: {train: .}
    official:
      train: {people: 3986, pictures: 136614}
