# At the top of the checkout: `conda env create -f environment.yml`, or `micromamba create -f environment.yml`.
# pip adds the rest. That includes torch: it would replace an older one from conda-forge, and break its torchvision.
name: unireid
channels: [conda-forge, nodefaults]
dependencies:
  - python>=3.11,<3.14
  - jupyterlab
  - matplotlib-base
  - numba
  - pandas
  - seaborn
  - pillow
  - pyarrow
  - scikit-learn
  - pip
  - pip:
      - --editable .[dev]
