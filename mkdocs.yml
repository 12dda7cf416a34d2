site_name: packlake
site_description: A lakehouse and PyTorch loader for training image and video models
site_dir: build/site
use_directory_urls: false # so that the site also opens from a disk
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # nothing is fetched from another host
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Start: README.md
  - Tutorial: tutorial.md
  - Guides:
      - Bring data in:
          - guides/collect/ingest.md
          - guides/collect/reruns.md
          - guides/collect/linking.md
          - guides/collect/ranges.md
          - guides/collect/shots.md
          - guides/collect/switching.md
      - Curate:
          - guides/curate/sql.md
          - guides/curate/subsets.md
          - guides/curate/view.md
          - guides/curate/editing.md
          - guides/curate/annotate.md
          - guides/curate/measure.md
          - guides/curate/duplicates.md
          - guides/curate/embeddings.md
          - guides/curate/computing.md
      - Train:
          - guides/train/loading.md
          - guides/train/captions.md
          - guides/train/columns.md
          - guides/train/custom.md
          - guides/train/recipes.md
          - guides/train/video.md
          - guides/train/sequences.md
          - guides/train/mixing.md
          - guides/train/caches.md
          - guides/train/ranks.md
          - guides/train/resuming.md
          - guides/train/gpu.md
          - guides/train/examples.md
      - Operate:
          - guides/operate/versions.md
          - guides/operate/upkeep.md
          - guides/operate/object-storage.md
          - guides/operate/export.md
          - guides/operate/ray.md
          - guides/operate/large-lakes.md
          - guides/operate/older-lakes.md
  - Reference:
      - Python:
          - reference/python.md
          - reference/lake.md
          - reference/preparing.md
          - reference/loading.md
          - reference/reports.md
      - Commands, SQL and files:
          - reference/commands.md
          - reference/sql.md
          - reference/recipe.md
          - reference/inputs.md
      - Rules and words:
          - reference/conventions.md
          - reference/guarantees.md
          - reference/glossary.md
      - Inside:
          - reference/format.md
          - reference/frame-index.md
          - reference/code.md
          - reference/extending.md
  - Figures: performance.md
