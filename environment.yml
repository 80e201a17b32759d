# `conda env create -f environment.yml`, or `micromamba create -f environment.yml`, at the top of the checkout.
# pip adds the dependencies of pyproject.toml, which is their one list.
name: unireid
channels: [conda-forge, nodefaults]
dependencies:
  - python>=3.11,<3.14
  - pip
  - pip:
      - --editable .[dev]
