# In the repository's root: conda env create -f environment.yml
# install.py reads the conda packages from this file. constraints.txt pins the rest.
name: cdonbd
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14 # gensim has no build for 3.15
  - gensim=4.4
  - ants=2.6 # only for raw images
  - pip
  - pip:
      - --find-links https://download.pytorch.org/whl/cpu/torch/
      - --constraint constraints.txt
      - --editable .[reference,cluster,lab]
