site_name: lesion
site_description: Test an explanation of a transformer before you trust it.
# `make docs` copies the pages here, so that links work alike in the repository and on the site.
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  palette:
    primary: white
    accent: deep orange
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

plugins:
  - search

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

nav:
  - Home: README.md
  - Start here:
      - Tutorial: docs/tutorial.md
      - Coming from other tools: docs/coming-from.md
      - Glossary: docs/glossary.md
  - Questions:
      - A first look: docs/look.md
      - Activation patching: docs/sweep.md
      - Circuit discovery: docs/edges.md
      - Auditing a circuit: docs/audit.md
      - Self-repair: docs/backups.md
      - Directions and steering: docs/directions.md
      - Probes: docs/probes.md
      - Retrieval heads: docs/retrieval.md
      - SAEs on new text: docs/dictionaries.md
      - Pruning: docs/pruning.md
      - Koopman spectra: docs/spectrum.md
  - Using lesion:
      - Prompts and units: docs/inputs.md
      - Edits from Python: docs/edits.md
      - Models: docs/models.md
      - Saved results: docs/formats.md
      - Long runs: docs/scaling.md
  - Evidence:
      - Accuracy: docs/accuracy.md
      - Speed: docs/performance.md
      - The papers' claims: docs/reproductions.md
  - Reference:
      - All pages: docs/reference/README.md
      - Commands:
          - docs/reference/options.md
          - docs/reference/adapt.md
          - docs/reference/audit.md
          - docs/reference/backups.md
          - docs/reference/circuit.md
          - docs/reference/direction.md
          - docs/reference/inspect.md
          - docs/reference/look.md
          - docs/reference/probe.md
          - docs/reference/prune.md
          - docs/reference/report.md
          - docs/reference/reproduce.md
          - docs/reference/retrieval.md
          - docs/reference/spectrum.md
          - docs/reference/sweep.md
          - docs/reference/train-dictionary.md
      - Python:
          - docs/reference/edits.md
          - docs/reference/python.md
      - Files:
          - docs/reference/prompts.md
          - docs/reference/text.md
          - docs/reference/circuit-files.md
          - docs/reference/dictionary-files.md
          - docs/reference/results.md
  - The project:
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md
      - Architecture: docs/architecture.md
