"""Works out, from the loss down, which sample each element of each gradient is due to."""
