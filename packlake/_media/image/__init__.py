"""Still images: what they are, and their pixels as they are displayed."""

from packlake._media.image.decode import ImageInfo, StoredPicture, crop_stored, decode_image, decode_stored, probe_image
from packlake._media.image.encode import encode_lossless
from packlake._media.image.formats import image_format, may_have_frames
from packlake._media.image.opening import inherited_orientation, is_turned_outside_exif, jpeg_header, opened_image

__all__ = [
    "ImageInfo",
    "StoredPicture",
    "crop_stored",
    "decode_image",
    "decode_stored",
    "encode_lossless",
    "image_format",
    "inherited_orientation",
    "is_turned_outside_exif",
    "jpeg_header",
    "may_have_frames",
    "opened_image",
    "probe_image",
]
