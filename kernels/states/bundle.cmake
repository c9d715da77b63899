bundle(pool states/pool.cu)
bundle(conv1d states/conv1d.cu)
bundle(merge states/merge.cu)
