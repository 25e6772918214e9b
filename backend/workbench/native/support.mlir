// Linked into code that a user's pipeline made. Allocations join a list, so that all can be freed after
// a call even if the pipeline frees nothing. The three words before each hold: next, previous, base.
llvm.func @malloc(i64) -> !llvm.ptr
llvm.func @free(!llvm.ptr)

llvm.mlir.global internal @torchkiln_allocations(dense<0> : tensor<3xi64>) : !llvm.array<3 x i64>
llvm.mlir.global internal @torchkiln_status(dense<0> : tensor<3xi64>) : !llvm.array<3 x i64>

llvm.func internal @torchkiln_aligned_alloc(%alignment: i64, %size: i64) -> !llvm.ptr {
  %header = llvm.mlir.constant(24 : i64) : i64
  %zero = llvm.mlir.constant(0 : i64) : i64
  %null = llvm.mlir.zero : !llvm.ptr
  %extra = llvm.add %alignment, %header : i64
  %total = llvm.add %size, %extra : i64
  %base = llvm.call @malloc(%total) : (i64) -> !llvm.ptr
  %address = llvm.ptrtoint %base : !llvm.ptr to i64
  %highest = llvm.add %address, %extra : i64
  %mask = llvm.sub %zero, %alignment : i64
  %aligned = llvm.and %highest, %mask : i64
  %offset = llvm.sub %aligned, %address : i64
  %memory = llvm.getelementptr %base[%offset] : (!llvm.ptr, i64) -> !llvm.ptr, i8
  %node = llvm.getelementptr %memory[-3] : (!llvm.ptr) -> !llvm.ptr, i64
  %head = llvm.mlir.addressof @torchkiln_allocations : !llvm.ptr
  %first = llvm.load %head : !llvm.ptr -> !llvm.ptr
  %none = llvm.icmp "eq" %first, %null : !llvm.ptr
  %neighbour = llvm.select %none, %head, %first : i1, !llvm.ptr
  %its_previous = llvm.getelementptr %neighbour[1] : (!llvm.ptr) -> !llvm.ptr, i64
  %own_previous = llvm.getelementptr %node[1] : (!llvm.ptr) -> !llvm.ptr, i64
  %own_base = llvm.getelementptr %node[2] : (!llvm.ptr) -> !llvm.ptr, i64
  llvm.store %first, %node : !llvm.ptr, !llvm.ptr
  llvm.store %head, %own_previous : !llvm.ptr, !llvm.ptr
  llvm.store %base, %own_base : !llvm.ptr, !llvm.ptr
  llvm.store %node, %its_previous : !llvm.ptr, !llvm.ptr
  llvm.store %node, %head : !llvm.ptr, !llvm.ptr
  llvm.return %memory : !llvm.ptr
}

llvm.func internal @torchkiln_malloc(%size: i64) -> !llvm.ptr {
  %alignment = llvm.mlir.constant(16 : i64) : i64
  %memory = llvm.call @torchkiln_aligned_alloc(%alignment, %size) : (i64, i64) -> !llvm.ptr
  llvm.return %memory : !llvm.ptr
}

llvm.func internal @torchkiln_free(%memory: !llvm.ptr) {
  %null = llvm.mlir.zero : !llvm.ptr
  %nothing = llvm.icmp "eq" %memory, %null : !llvm.ptr
  llvm.cond_br %nothing, ^done, ^unlink
^unlink:
  %head = llvm.mlir.addressof @torchkiln_allocations : !llvm.ptr
  %own_next = llvm.getelementptr %memory[-3] : (!llvm.ptr) -> !llvm.ptr, i64
  %own_previous = llvm.getelementptr %memory[-2] : (!llvm.ptr) -> !llvm.ptr, i64
  %own_base = llvm.getelementptr %memory[-1] : (!llvm.ptr) -> !llvm.ptr, i64
  %next = llvm.load %own_next : !llvm.ptr -> !llvm.ptr
  %previous = llvm.load %own_previous : !llvm.ptr -> !llvm.ptr
  %base = llvm.load %own_base : !llvm.ptr -> !llvm.ptr
  %last = llvm.icmp "eq" %next, %null : !llvm.ptr
  %neighbour = llvm.select %last, %head, %next : i1, !llvm.ptr
  %its_previous = llvm.getelementptr %neighbour[1] : (!llvm.ptr) -> !llvm.ptr, i64
  llvm.store %next, %previous : !llvm.ptr, !llvm.ptr
  llvm.store %previous, %its_previous : !llvm.ptr, !llvm.ptr
  llvm.call @free(%base) : (!llvm.ptr) -> ()
  llvm.br ^done
^done:
  llvm.return
}

llvm.func @torchkiln_release() {
  %null = llvm.mlir.zero : !llvm.ptr
  %head = llvm.mlir.addressof @torchkiln_allocations : !llvm.ptr
  llvm.br ^test
^test:
  %node = llvm.load %head : !llvm.ptr -> !llvm.ptr
  %empty = llvm.icmp "eq" %node, %null : !llvm.ptr
  llvm.cond_br %empty, ^done, ^free
^free:
  %memory = llvm.getelementptr %node[3] : (!llvm.ptr) -> !llvm.ptr, i64
  llvm.call @torchkiln_free(%memory) : (!llvm.ptr) -> ()
  llvm.br ^test
^done:
  llvm.return
}

llvm.func @torchkiln_status_address() -> !llvm.ptr {
  %status = llvm.mlir.addressof @torchkiln_status : !llvm.ptr
  llvm.return %status : !llvm.ptr
}

llvm.func internal @torchkiln_fail(%number: i64, %first: i64, %second: i64) {
  %status = llvm.mlir.addressof @torchkiln_status : !llvm.ptr
  %one = llvm.getelementptr %status[1] : (!llvm.ptr) -> !llvm.ptr, i64
  %two = llvm.getelementptr %status[2] : (!llvm.ptr) -> !llvm.ptr, i64
  llvm.store %number, %status : i64, !llvm.ptr
  llvm.store %first, %one : i64, !llvm.ptr
  llvm.store %second, %two : i64, !llvm.ptr
  llvm.return
}
