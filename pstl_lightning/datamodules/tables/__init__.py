"""Tables as people save them: text, Excel or Parquet. The readers import neither torch nor Lightning."""

from pstl_lightning.datamodules.tables.sheets import Layout, read_table

__all__ = ["Layout", "read_table"]
