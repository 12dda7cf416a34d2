"""Write the files of this folder with Spark. They are from pyspark 4.3.0, which the tests do not need."""

import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from pyspark.sql import SparkSession


def picture(seed, kind):
    Image.new("RGB", (16, 16), (40 * seed, 200 - 30 * seed, 90)).save(file := io.BytesIO(), kind)
    return file.getvalue()


session = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
spark = session.config("spark.driver.bindAddress", "127.0.0.1").config("spark.driver.host", "127.0.0.1").getOrCreate()
# The masks repeat, so they get a dictionary.
rows = [((picture(n, "jpeg"), f"{n}.jpg"), picture(n % 2, "png") if n else None, f"picture {n}") for n in range(6)]
frame = spark.createDataFrame(rows, "image struct<bytes: binary, path: string>, mask binary, text string").coalesce(1)
for version, codec in (("v1", "snappy"), ("v1", "zstd"), ("v1", "lz4"), ("v2", "snappy"), ("v2", "none")):
    with tempfile.TemporaryDirectory() as folder:
        frame.write.option("parquet.writer.version", version).parquet(folder, "overwrite", compression=codec)
        shutil.copy(next(Path(folder).glob("*.parquet")), Path(__file__).with_name(f"{version}-{codec}.parquet"))
