# Python and make come from conda-forge, and every Python package from the one set of pins.
# Run from the checkout: micromamba create -f environment.yml
name: aegislib
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - make
  - pip:
      - --requirement requirements.txt
      - --editable .[lab]
