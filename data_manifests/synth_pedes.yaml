name: synth_pedes
title: SYNTH-PEDES (Zuo et al., NeurIPS 2024), whose captions a model wrote
source: https://github.com/Zplusdragon/PLIP
terms: Research only.
layout: SYNTH-PEDES/synthpedes-dataset.json and SYNTH-PEDES/Part1/55/3.jpg
unchecked: The layout is that which its authors describe; it has not been checked on the real files.
annotations: [synthpedes-dataset.json, synthpedes_dataset.json]
editions:
  - folders: [SYNTH-PEDES, SYNTH_PEDES, synthpedes]
    splits: {train: .}
    official:
      train: {people: 312321, pictures: 4791711, captions: 12138157}
