def get_mn_major_tma_aligned_tensor(scales):
    return scales
