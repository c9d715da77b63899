bundle(serving serving/serving.cu)
