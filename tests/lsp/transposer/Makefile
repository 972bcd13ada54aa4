app: app.cu
	nvcc -arch=native -O2 app.cu -o app
