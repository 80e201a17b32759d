# At the top of the checkout: `conda env create -f environment.yml`, or `micromamba create -f environment.yml`.
# conda-forge gives the compiled libraries. pip adds the rest, and holds all to the versions in pyproject.toml.
name: unireid
channels: [conda-forge, nodefaults]
dependencies:
  - python>=3.11,<3.14
  - jupyterlab
  - matplotlib-base
  - numba
  - pandas
  - pillow
  - pyarrow
  - pytorch
  - scikit-learn
  - torchvision
  - pip
  - pip:
      - --editable .[dev]
