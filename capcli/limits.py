"""Input size limits, far above typical values. docs/custom-datasets.md lists them."""

MAX_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 2**30
MAX_IMAGE_SIZE = 2048
MAX_CAPTION_CHARACTERS = 20_000
MAX_CAPTION_TOKENS = 4096
MAX_ADAPTER_TOKENS = 2048  # per text, counted by the pretrained model's tokenizer
MAX_QUESTION_CHARACTERS = 2000
MAX_CHOICES = 256
MAX_BEAM = 256
MAX_ANNOTATION_BYTES = 2**29
MAX_ANNOTATION_VALUES = 25_000_000
MAX_SKIPPED_FRACTION = 0.2
MAX_VIEWS = 1024  # images, frames, slides or feature files per case
MAX_BAG_VALUES = 2**29
MAX_UNPACKED_BYTES = 2**31  # decompressed size of a workbook
MAX_ARCHIVE_MEMBERS = 5_000_000
MAX_COMPRESSION_RATIO = 100  # of a tar file, whose images are already compressed

# Server limits.
MAX_REQUEST_BYTES = 2**25
MAX_REQUEST_VIEWS = 16
MAX_REQUEST_BEAM = 16  # also limits the caption count and the choice count
MAX_REQUEST_TOKENS = 1024
MAX_QUEUED_REQUESTS = 64
MAX_HEADER_SECONDS = 10
MAX_UPLOAD_SECONDS = 60
