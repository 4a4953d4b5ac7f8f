# A boot sector that runs a static Linux program of up to 4 MB from the disk, with AVX-512 on.
# It answers the few system calls that the program needs, and prints through Bochs's port 0xe9.
.code16
    cli
    in $0x92, %al               # open the A20 line
    or $2, %al
    out %al, $0x92
    movl $0x2003, 0x1000        # 64 pages of 2 MB, each mapped to itself
    movl $0x3003, 0x2000
    mov $0x3000, %bx
    mov $0x83, %eax
0:  mov %eax, (%bx)
    add $0x200000, %eax
    add $8, %bx
    cmp $0x3200, %bx
    jne 0b
    mov $0x1000, %eax
    mov %eax, %cr3
    mov $0x40620, %eax          # PAE, SSE and XSAVE
    mov %eax, %cr4
    mov $0xc0000080, %ecx       # long mode, and the syscall instruction
    mov $0x101, %eax
    xor %edx, %edx
    wrmsr
    lgdt table_pointer
    mov $0x80000013, %eax
    mov %eax, %cr0
    ljmp $8, $long_mode

.code64
long_mode:
    mov $0x400000, %edi
    xor %ebx, %ebx
0:  mov $0x1f2, %edx            # read sector %bx of the disk
    .irp value, $1, %bl, %bh, $0, $0xe0, $0x20
    mov \value, %al
    out %al, %dx
    inc %edx
    .endr
    dec %edx
1:  in %dx, %al
    test $8, %al
    jz 1b
    mov $0x1f0, %edx
    mov $256, %ecx
    rep insw
    inc %ebx
    cmp $8192, %ebx
    jne 0b
    xor %edx, %edx
    mov $0xe7, %eax             # the state of AVX and AVX-512
    xsetbv
    mov $0xc0000082, %ecx       # where a system call goes
    mov $system_call, %eax
    wrmsr
    mov $0x400000, %esp
    .irp word, 0, 0, 0x7c00, 25, 4096, 6, 0, 0, 0x7dfc, 1
    push $\word                 # from the last: argc, argv, no environment, AT_PAGESZ, AT_RANDOM
    .endr
    jmp *0x400018               # the ELF header's entry

system_call:
    sub $128, %rsp              # past the red zone
    push %rcx
    push %rdx
    push %rsi
    cmp $12, %eax               # brk: the heap only grows
    jne 1f
    mov heap_end, %eax
    cmp %rax, %rdi
    cmova %rdi, %rax
    mov %eax, heap_end
    jmp 9f
1:  cmp $158, %eax              # arch_prctl: set the base of thread-local storage
    jne 2f
    mov $0xc0000100, %ecx
    mov %esi, %eax
    xor %edx, %edx
    wrmsr
    xor %eax, %eax
    jmp 9f
2:  cmp $1, %eax                # write
    jne 3f
    mov %rdx, %rax
    mov %rdx, %rcx
    mov $0xe9, %edx
    rep outsb
    jmp 9f
3:  cmp $231, %eax              # exit_group: a fault ends the emulator
    jne 4f
    ud2
4:  cmp $9, %eax                # mmap fails, so that malloc uses brk; all else succeeds
    mov $0, %eax
    jne 9f
    mov $-12, %rax
9:  pop %rsi
    pop %rdx
    ret $128

heap_end:
    .long 0x1000000
table:
    .quad 0, 0x00209a0000000000
table_pointer:
    .word 15
    .long table
    .org 510
    .word 0xaa55
