"""EasyRec's embedding-parallel checkpoints: one bare file per variable and worker."""
